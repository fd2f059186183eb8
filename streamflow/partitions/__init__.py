"""Running Walks: edges with credit, the stages between them, the workers that host those, and their supervisor."""
