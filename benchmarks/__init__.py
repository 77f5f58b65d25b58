"""Speed and memory measurements. docs/performance.md holds their figures."""
