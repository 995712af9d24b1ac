"""What every operator stands on. Nothing here knows one."""
