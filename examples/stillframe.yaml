save:
  every_steps: 10
  on_signals: [SIGTERM]
keep:
  last: 2
memory:
  linger_seconds: 60
