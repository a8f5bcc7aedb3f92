"""Makes the GPU figures of docs/performance.md; see __main__.py."""
