"""Settings, import watching, patching, policy and the record. Knows no framework."""
