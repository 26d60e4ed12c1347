"""Each tenant's weight and limits."""
