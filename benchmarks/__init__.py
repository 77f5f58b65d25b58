"""These scripts measure speed, memory and search quality. docs/performance.md has the figures."""
