"""The trial process and what runs in it. Only this package imports the user's code."""
