"""Each rule has a module with its checks and its wording, and a page that explains it. None knows a framework."""
