version: 1
settings:
  device: cpu
  batch_size: 32
  accumulate: 1
  lr: 0.003
  warmup_steps: 0
  lr_scale: 1.0
  batch_scale: 1.0
  num_workers: 0
  prefetch_factor: null
  persistent_workers: false
  pin_memory: false
  num_threads: 1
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
measured:
  samples_per_s: 140580.0
  baseline_samples_per_s: 51927.0
  speedup: 2.7073
  speedup_interval:
  - 2.4539
  - 2.9869
  setup_s: 0.02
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
  model: Sequential ecbae8609af7
  dataset: TensorDataset 6eb3860b2acb
  samples: 4096
  optimizer: AdamW 63c3df27dfd3
  step: MSELoss
  loop: autotune
  config: bc36c04bba76
notes: []
