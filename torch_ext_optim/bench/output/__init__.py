"""Records as text, Markdown, charts and files."""
