"""Checks of what users pass, shared by the ops and the reference so that both refuse alike."""
