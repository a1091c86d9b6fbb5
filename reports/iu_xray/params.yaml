# The settings that made results.csv. docs/reproduction.md has the command that runs them.
dataset: iu_xray
size: small
seeds: [0]
repeat:
  experiments: [text_to_text, baseline, tailored_decoder, alternative_training, token_mixer, jima, grounded]
  seeds: [1, 2]

datasets:
  iu_xray: {split_file: "R2Gen's annotation.json", max_length: 60, min_count: 3, labeller: rules}

scoring: {splits: [test], protocols: [strict, r2gen], baseline: baseline}
hardware: {device: cpu, threads: 1}  # either changes the rounding, and so the runs

sizes:
  small:
    trunk: {name: facebook/dinov2-small}
    model: {width: 128, heads: 4, layers: 3, feed_forward: 256, encoder_layers: 1, encoder_feed_forward: 256, dropout: 0.1}
    train: {epochs: 16, batch_size: 32, lr: 0.002, clip: 1.0, schedule: cosine, patience: 1.0, search: {length_penalty: 1.0}}
    methods:
      jima:
        model: {pretraining_epochs: 6, alpha: 0.003, max_memory_weights: 0, bottleneck: 64}
        train: {epochs: 6}
      grounded: {model: {layers: 2}, train: {epochs: 20, lr: 0.003, search: {beam: 6, length_penalty: 0.0}}}

experiments:
  constant: {method: constant, title: Constant report, tables: [floors], trunk: {fine_tune: false}}
  constant_of_all:
    {method: constant, title: "Constant report, of all", tables: [floors], model: {candidates: 2069}}
  nearest_neighbour: {method: nearest_neighbour, title: Nearest neighbour, tables: [floors], trunk: {fine_tune: false}}
  text_to_text: {method: token_mixer, title: Text-to-text, tables: [table4], model: {decoder: first_layer, objective: t}}
  baseline: {method: token_mixer, title: Baseline, tables: [table4], model: {decoder: first_layer, objective: v}}
  tailored_decoder: {method: token_mixer, title: + tailored decoder, tables: [table4], model: {objective: v}}
  alternative_training: {method: token_mixer, title: + alternative training, tables: [table4], model: {decoder: first_layer}}
  token_mixer: {method: token_mixer, title: Token-Mixer, tables: [table4, table5]}
  jima: {method: jima, title: JIMA, tables: [jima]}
  jima_no_task1: {method: jima, title: JIMA without task 1, tables: [jima], model: {without_task: 1}}
  jima_no_task2: {method: jima, title: JIMA without task 2, tables: [jima], model: {without_task: 2}}
  jima_no_task3: {method: jima, title: JIMA without task 3, tables: [jima], model: {without_task: 3}}
  grounded:
    method: grounded
    title: Grounded
    tables: [ours]
    trunk: {fine_tune: false}
    train: {views: fused, select: cider}
