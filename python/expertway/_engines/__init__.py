"""What the integrations with inference engines share. Nothing here imports an engine."""
