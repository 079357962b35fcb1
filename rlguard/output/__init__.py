"""This package writes the log, the record, the metrics and the evidence."""
