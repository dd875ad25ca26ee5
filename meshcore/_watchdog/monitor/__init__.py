"""The monitor process, which reads its host's call logs and gives verdicts. It imports no torch."""
