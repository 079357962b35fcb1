"""The core holds the Run, the policy and the settings. It knows no framework."""
