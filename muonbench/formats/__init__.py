"""The files that muonbench reads and writes, and when two of them mean the same. No torch."""
