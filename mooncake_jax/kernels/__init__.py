"""Fast formulations: functions from arrays to arrays that know nothing of the engine."""
