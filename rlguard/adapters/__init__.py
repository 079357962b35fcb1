"""Each package here finds one library's data and feeds it to a Run. None imports its library at the top."""
