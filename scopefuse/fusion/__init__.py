"""From passes to a rewritten graph: results, their checks, and the applier."""
