# Every key of stillframe's configuration, with its default. All are optional.

save:
  every_steps: null     # maybe_save saves at multiples of this
  every_minutes: null   # and when this long has passed since the last save
  on_signals: []        # and after one of these, such as [SIGTERM]; should_stop is then true

snapshot:
  every_steps: null     # held in memory, and written only if the trainers die

keep:                   # with neither key, every checkpoint is kept
  last: null            # the newest so many
  every_steps: null     # and every multiple of this

memory:
  device: auto          # device memory that a save may borrow: auto, 0, or a size such as 4GiB
  linger_seconds: 300   # how long the keeper holds a snapshot after the trainers die

log:
  level: info           # debug, info, warning or error

timeout_seconds: 600    # the longest wait for a save, a rank or the keeper
