# The plan of this record, fixed before any of its scores. docs/published-scores.md has the commands.
dataset: iu_xray
size: paper

record:  # each group is run and scored by itself, with seed 0
  floors: {experiments: [constant]}
  without_components: {experiments: [baseline]}
  with_components: {experiments: [token_mixer]}
  curriculum: {experiments: [jima]}

datasets:
  iu_xray: {split_file: "R2Gen's annotation.json", max_length: 60, min_count: 3, labeller: rules}

scoring:
  splits: [test]
  protocols: [strict, r2gen]
  metrics: [bleu, meteor, rouge_l, cider, clinical, nll, image_gain, image_match, finding_f1, false_findings]
  baseline: null  # One seed supports no claim.
tables: {protocol: r2gen}
hardware: {device: cpu, threads: 1}  # either changes the rounding, and so the runs

sizes:
  paper:
    trunk: {name: timm/resnet50.a1_in1k, fine_tune: true}
    model: {width: 512, heads: 8, layers: 12, feed_forward: 512, encoder_layers: 3, encoder_feed_forward: 2048, dropout: 0.1}
    train: {init: xavier, batches: random, clip_value: 0.1, select_protocol: r2gen, patience: 1.0, precision: bfloat16}
    methods:
      token_mixer:  # the first 20 of the paper's 60 epochs, after which its rates first fall
        model: {convolution_lr: 2.0e-5, mixing_rounds: 9, text_norm: post}
        train: {epochs: 20, batch_size: 64, lr: 1.0e-4, trunk_lr: 2.0e-5, schedule: constant}
      jima:  # 2 of the paper's 30 epochs of pretraining and 1 of its 70 after them, on a ResNet-50 for its 101
        model: {pretraining_epochs: 2, layers: 3, encoder_feed_forward: 512, alpha: 4.0e-4}
        train: {epochs: 1, batch_size: 16, optimizer: adam, views: fused, lr: 1.0e-5, trunk_lr: 4.0e-4,
                schedule: step, decay: 0.8, decay_stages: null}

experiments:
  constant: {method: constant, title: Constant report, tables: [floors], trunk: {name: tiny, fine_tune: false}}
  baseline: {method: token_mixer, title: Baseline, tables: [table4], model: {decoder: first_layer, objective: v}}
  token_mixer: {method: token_mixer, title: Token-Mixer, tables: [table4]}
  jima: {method: jima, title: JIMA, tables: [jima]}
