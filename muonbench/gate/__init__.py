"""`check` and `assert_robust`. No torch."""
