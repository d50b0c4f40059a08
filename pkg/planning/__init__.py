"""Cutting a reduction into shares. No worker is started here."""
