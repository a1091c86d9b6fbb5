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
      r2gen: {model: {patch_dropout: 0.1}}
      wcl: {model: {projection: 64}, train: {epochs: 4, lr: 5.0e-4}}
      timer: {model: {trial_every: 10, unlikelihood_weight: 10000}, train: {epochs: 4, lr: 5.0e-4}}
      cmn: {model: {slots: 256, top_k: 16, patch_dropout: 0.1}}
      cmm_rl: {model: {slots: 256, top_k: 16, patch_dropout: 0.1}}
      rrg: {model: {layers: 1, feed_forward: 512}, train: {search: {beam: 2}}}
      ratchet: {train: {warmup: 0.5, search: {beam: 1}}}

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
  tm_pretrained_text:
    method: token_mixer
    title: Pretrained text encoder
    tables: [table5]
    sizes:
      small: {model: {text_encoder: sentence-transformers/all-MiniLM-L6-v2}}
  tm_cross_attention: {method: token_mixer, title: Transformer decoder, tables: [table5], model: {decoder: cross_attention}}
  tm_v_or_t: {method: token_mixer, title: L(V) or L(T), tables: [table5], model: {objective: v_or_t}}
  tm_v_plus_t: {method: token_mixer, title: L(V) + L(T), tables: [table5], model: {objective: v_plus_t}}
  tm_mixed_only: {method: token_mixer, title: L(Yv) + L(Yt), tables: [table5], model: {objective: mixed_only}}
  tm_lambda_0: {method: token_mixer, title: λ = 0%, tables: [table5], model: {mixing_ratio: 0.0}}
  tm_lambda_25: {method: token_mixer, title: λ = 25%, tables: [table5], model: {mixing_ratio: 0.25}}
  tm_lambda_50: {method: token_mixer, title: λ = 50%, tables: [table5], model: {mixing_ratio: 0.5}}
  tm_lambda_75: {method: token_mixer, title: λ = 75%, tables: [table5], model: {mixing_ratio: 0.75}}
  tm_lambda_100: {method: token_mixer, title: λ = 100%, tables: [table5], model: {mixing_ratio: 1.0}}
  jima: {method: jima, title: JIMA, tables: [jima]}
  jima_no_task1: {method: jima, title: JIMA without task 1, tables: [jima], model: {without_task: 1}}
  jima_no_task2: {method: jima, title: JIMA without task 2, tables: [jima], model: {without_task: 2}}
  jima_no_task3: {method: jima, title: JIMA without task 3, tables: [jima], model: {without_task: 3}}
  r2gen: {method: r2gen, title: R2Gen, tables: [peers]}
  cmn: {method: cmn, title: CMN, tables: [peers]}
  ratchet: {method: ratchet, title: RATCHET, tables: [peers]}
  cmm: {method: cmm_rl, title: CMM}
  rrg_nll: {method: rrg, title: RRG (NLL)}
  grounded:
    method: grounded
    title: Grounded
    tables: [ours]
    trunk: {fine_tune: false}
    train: {views: fused, select: cider}

continued:
  - {name: wcl, start_from: r2gen, method: wcl, title: WCL, tables: [peers]}
  - {name: timer, start_from: r2gen, method: timer, title: TIMER, tables: [peers]}
  - name: cmm_rl
    start_from: cmm
    title: CMM+RL
    tables: [peers]
    train: {rewards: {bleu4: 0.99}, select: reward}
    sizes:
      small: {train: {epochs: 4, lr: 1.0e-4}}
  - name: rrg
    start_from: rrg_nll
    title: RRG
    tables: [peers]
    train: {select: reward}
    sizes:
      small: {train: {epochs: 2, lr: 1.0e-4, rewards: {bertscore: 0.495, clinical_f1: 0.495}}}
