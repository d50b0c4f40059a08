"""Making sure that nothing which a user's function writes is lost."""
