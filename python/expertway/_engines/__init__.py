"""What the integrations with inference engines and training frameworks share. Nothing here imports one."""
