"""Why a job is slow: the findings, and the experiments behind them."""
