dataset: phantoms
datasets:
  phantoms:
    max_length: 20
    min_count: 6
    path: raw
    restricted: false
    shares: [0.6, 0.15, 0.25]
experiments:
  baseline:
    method: token_mixer
    model: {decoder: first_layer, objective: v}
    tables: [table4]
  constant: {method: constant}
  token_mixer:
    method: token_mixer
    tables: [table4]
hardware: {device: cpu, threads: 1}
scoring:
  metrics: [bleu, rouge_l, cider, clinical, token_f1]
  resamples: 100
  splits: [test]
seeds: [0]
size: tiny
sizes:
  tiny:
    methods:
      cmm_rl:
        model: {patch_dropout: 0.0, slots: 6, top_k: 3}
      cmn:
        model: {patch_dropout: 0.0, slots: 6, top_k: 3}
      grounded:
        model: {guidance: 0.5, penalty: 0.03, prompt_dropout: 0.1, word_cost: 
            1.0}
      jima:
        model: {alpha: 0.02, bottleneck: 6, max_memory_weights: 0, 
            pretraining_epochs: 3}
      r2gen:
        model: {patch_dropout: 0.0}
      ratchet:
        model: {}
      rrg:
        model: {layers: 1}
      timer:
        model: {trial_every: 10, unlikelihood_weight: 10000}
      token_mixer:
        model: {prompt_dropout: 0.1}
      wcl:
        model: {projection: 6}
    model: {dropout: 0.0, encoder_feed_forward: 12, encoder_layers: 1, 
        feed_forward: 12, heads: 2, layers: 2, width: 8}
    train: {batch_size: 4, clip: 1.0, epochs: 12, lr: 0.02, patience: 1.0, 
        schedule: cosine, select: cider, trunk_lr: 0.001}
    trunk: {grid: 5, image_size: 40, name: tiny}
