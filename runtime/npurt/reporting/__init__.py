"""What users are told: findings, the lines of source that they name, and which ones to leave out."""
