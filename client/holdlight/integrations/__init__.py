"""Ready-made attachments to other trainers. Each imports its trainer, which Holdlight does not install."""
