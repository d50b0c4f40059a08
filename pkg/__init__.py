"""trainmap"""
