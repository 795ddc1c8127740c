version: 1
settings:
  device: cpu
  batch_size: 16
  accumulate: 1
  lr: 0.001
  warmup_steps: 0
  lr_scale: 1.0
  batch_scale: 1.0
  num_workers: 1
  prefetch_factor: null
  persistent_workers: true
  pin_memory: false
  num_threads: null
  worker_threads: null
  reset_affinity: false
  cache: memory
  autocast: none
  tf32: null
  cudnn_benchmark: null
  channels_last: false
  fused_optimizer: true
  cuda_graph: false
  compile: none
  keep_freed_memory: false
  keep_on_host: []
measured:
  samples_per_s: 41831.0
  baseline_samples_per_s: 2179.0
  speedup: 19.197
  speedup_interval:
  - 18.612
  - 19.8
  setup_s: 0.0
  confirmed: true
  extrapolated: false
checks:
  data: passed
  numerics: passed
  learning: not_needed
machine:
  cpu: AMD EPYC
  cores: 2
  memory_gib: 24
  gpu: none
  processes: 1
  system: Linux
  torch: '2.14'
workload:
  model: 9 weights on cpu, 73bd0f6d0a0b
  loader: Rows by SequentialSampler, in batches of 16, with 0 workers
  batches: '[[9]]'
  script: plain
  config: 'f34a9f36b0df batch_size: 16'
notes: []
