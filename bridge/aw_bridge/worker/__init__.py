"""The replica's side: it takes requests and sends their outcomes."""
