# The plan of this record, fixed before any of its test scores. docs/languages.md has the command.
dataset: ultrasound_thyroid
size: small

record:  # each group is run and scored by itself, with seeds from 0
  floors: {experiments: [constant, constant_of_all, nearest_neighbour]}
  plain: {seeds: 3, experiments: [baseline, baseline_consensus]}
  both_components: {seeds: 3, experiments: [token_mixer, token_mixer_consensus]}
  one_component:
    seeds: 3
    experiments: [tailored_decoder, tailored_decoder_consensus, alternative_training, alternative_training_consensus]
  curriculum: {seeds: 3, experiments: [jima, jima_consensus]}
  peers: {seeds: 3, experiments: [r2gen, r2gen_consensus]}

datasets:
  ultrasound_thyroid: {format: ultrasound_thyroid, words: "jieba:key_technical_words.txt", min_count: 1, labeller: none}

scoring:
  splits: [test]
  protocols: [strict, raw]  # The authors' scores count punctuation, as `raw` does.
  metrics: [bleu, rouge_l, cider, nll, image_gain, image_match]
  baseline: baseline
tables: {protocol: raw}
hardware: {device: cpu, threads: 1}  # either changes the rounding, and so the runs

claims:
  - &claim {table: table4, a: token_mixer, b: baseline, metric: [nll, image_gain, bleu4], margin: {nll: 1%, image_gain: 20%, bleu4: 5%}}
  - {<<: *claim, a: tailored_decoder}
  - {<<: *claim, a: alternative_training}
  - {<<: *claim, table: jima, a: jima}
  - {<<: *claim, table: jima, a: jima, b: r2gen}
  - &search {table: searches, a: baseline_consensus, b: baseline, metric: bleu4, margin: 5%}
  - {<<: *search, a: token_mixer_consensus, b: token_mixer}
  - {<<: *search, a: jima_consensus, b: jima}
  - {<<: *search, table: floors, a: baseline, b: constant_of_all}

sizes:  # These are the settings of IU X-Ray's record, except that a model reads both images.
  small:
    trunk: {name: facebook/dinov2-small}
    model: {width: 128, heads: 4, layers: 3, feed_forward: 256, encoder_layers: 1, encoder_feed_forward: 256, dropout: 0.1}
    train: {epochs: 16, batch_size: 32, lr: 0.002, clip: 1.0, schedule: cosine, patience: 1.0, select: nll, search: {length_penalty: 1.0}, views: fused}
    methods:
      jima:
        model: {pretraining_epochs: 6, alpha: 0.003, max_memory_weights: 0, bottleneck: 64}
        train: {epochs: 10}
      r2gen: {model: {patch_dropout: 0.1}}

experiments:
  constant: {method: constant, title: Constant report, tables: [floors]}
  constant_of_all: {method: constant, title: "Constant report, of all", tables: [floors], model: {candidates: 1719}}
  nearest_neighbour: {method: nearest_neighbour, title: Nearest neighbour, tables: [floors]}
  baseline: {method: token_mixer, title: Baseline, tables: [table4], model: {decoder: first_layer, objective: v}}
  tailored_decoder: {method: token_mixer, title: + tailored decoder, tables: [table4], model: {objective: v}}
  alternative_training: {method: token_mixer, title: + alternative training, tables: [table4], model: {decoder: first_layer}}
  token_mixer: {method: token_mixer, title: Token-Mixer, tables: [table4]}
  jima: {method: jima, title: JIMA, tables: [jima]}
  r2gen: {method: r2gen, title: R2Gen, tables: [peers]}
  baseline_consensus: &consensus {model_of: baseline, decode: {strategy: consensus}, title: "Baseline, consensus", tables: [table4]}
  tailored_decoder_consensus: {<<: *consensus, model_of: tailored_decoder, title: "+ tailored decoder, consensus"}
  alternative_training_consensus: {<<: *consensus, model_of: alternative_training, title: "+ alternative training, consensus"}
  token_mixer_consensus: {<<: *consensus, model_of: token_mixer, title: "Token-Mixer, consensus"}
  jima_consensus: {<<: *consensus, model_of: jima, title: "JIMA, consensus", tables: [jima]}
  r2gen_consensus: {<<: *consensus, model_of: r2gen, title: "R2Gen, consensus", tables: [peers]}
