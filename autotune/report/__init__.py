"""Shows a search to a person: in a terminal, a notebook or a web page."""
