"""One module per rule: its explanation, its wording and its check on plain data. Knows no framework."""
