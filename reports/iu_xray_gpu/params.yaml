# The plan of this record, fixed before any of its scores. docs/published-scores.md has the commands.
dataset: iu_xray
size: paper

record:  # each group is run and scored by itself, with seeds from 0
  floors: {experiments: [constant]}
  table4: {seeds: 3, experiments: [text_to_text, baseline, tailored_decoder, alternative_training, token_mixer]}
  curriculum: {experiments: [jima, jima_code_rates]}
  by_likelihood: {experiments: [baseline_by_nll, token_mixer_by_nll]}

datasets:
  iu_xray: {split_file: "R2Gen's annotation.json", max_length: 60, min_count: 3, labeller: rules}

scoring:
  splits: [test]
  protocols: [strict, r2gen]
  metrics: [bleu, meteor, rouge_l, cider, clinical, nll, image_gain, image_match, finding_f1, false_findings]
  baseline: baseline
tables: {protocol: r2gen}
hardware: {device: auto}  # The record was made on a GPU, where a seed does not repeat a run exactly.

claims:  # Each has the published gap in BLEU-4 as its margin.
  - &bleu4 {metric: bleu4, protocol: r2gen, table: table4, a: token_mixer, b: baseline, published: 0.034}
  - {<<: *bleu4, a: tailored_decoder, b: baseline, published: 0.013}
  - {<<: *bleu4, a: alternative_training, b: baseline, published: 0.017}
  - {<<: *bleu4, a: token_mixer, b: tailored_decoder, published: 0.021}
  - {<<: *bleu4, a: token_mixer, b: alternative_training, published: 0.017}
  - {<<: *bleu4, table: ceiling, a: text_to_text, b: token_mixer, published: 0.510}

sizes:
  paper:
    trunk: {name: timm/resnet50.a1_in1k, fine_tune: true}
    model: {width: 512, heads: 8, layers: 12, feed_forward: 512, encoder_layers: 3, encoder_feed_forward: 2048, dropout: 0.1}
    train: {epochs: 60, batch_size: 64, lr: 1.0e-4, trunk_lr: 2.0e-5, schedule: step, decay: 0.1, decay_stages: 3,
            batches: random, select_protocol: r2gen, init: xavier, clip_value: 0.1}
    methods:
      token_mixer:
        model: {convolution_lr: 2.0e-5, mixing_rounds: 9, text_norm: post}
      jima:
        trunk: {name: timm/resnet50.tv_in1k}  # The paper has torchvision's ResNet-101.
        model: {pretraining_epochs: 30, layers: 3, encoder_feed_forward: 512, alpha: 4.0e-4}
        train: {epochs: 70, batch_size: 16, optimizer: adam, views: fused, lr: 1.0e-5, trunk_lr: 4.0e-4, decay: 0.8, decay_stages: null}

experiments:
  constant: {method: constant, title: Constant report, tables: [floors], trunk: {name: tiny, fine_tune: false}}
  text_to_text: {method: token_mixer, title: Text-to-text, tables: [table4], model: {decoder: first_layer, objective: t}}
  baseline: {method: token_mixer, title: Baseline, tables: [table4], model: {decoder: first_layer, objective: v}}
  tailored_decoder: {method: token_mixer, title: + tailored decoder, tables: [table4], model: {objective: v}}
  alternative_training: {method: token_mixer, title: + alternative training, tables: [table4], model: {decoder: first_layer}}
  token_mixer: {method: token_mixer, title: Token-Mixer, tables: [table4]}
  jima: {method: jima, title: JIMA, tables: [jima]}
  jima_code_rates:
    method: jima
    title: JIMA, its code's rates
    tables: [jima]
    train: {lr: 1.0e-4, trunk_lr: 5.0e-5, decay: 0.1, decay_stages: 2}
  baseline_by_nll:
    method: token_mixer
    title: Baseline, epoch by nll
    tables: [table4]
    model: {decoder: first_layer, objective: v}
    train: {select: nll}
  token_mixer_by_nll: {method: token_mixer, title: "Token-Mixer, epoch by nll", tables: [table4], train: {select: nll}}
