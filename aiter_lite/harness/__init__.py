"""`check`, `bench` and `tune`, written once over the cases of any operator."""
