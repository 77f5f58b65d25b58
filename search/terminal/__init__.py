"""What a search prints on the terminal: its plan, its progress and its standings."""
