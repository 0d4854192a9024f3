"""Timeline to slots to clauses, with what was lost. Imports no torch."""
