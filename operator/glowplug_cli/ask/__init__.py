"""`glowplug repair` and `glowplug rollback`: both annotate a resource, and follow its status."""
