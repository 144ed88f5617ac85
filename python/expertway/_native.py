"""Python prefers the built extension to this file. It shows import-linter, which reads only source, that module."""

raise ImportError("the extension expertway._native has not been built; run `pip install .` or `scripts/setup`")
