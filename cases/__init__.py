"""Case specs and the list of known gaps: data only."""
