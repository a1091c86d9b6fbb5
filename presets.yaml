# The sizes, and what each experiment's name in params.yaml stands for. Values in params.yaml are laid over these.
sizes:
  tiny:
    trunk: {name: tiny, image_size: 56}
    model: {width: 48, heads: 2, layers: 2, feed_forward: 96, encoder_layers: 1, encoder_feed_forward: 96, dropout: 0.0}
    train: {epochs: 24, batch_size: 16, lr: 0.003, trunk_lr: 0.001, clip: 1.0, schedule: cosine, patience: 1.0, select: nll}
    methods:
      token_mixer: {model: {prompt_dropout: 0.1}}
      jima:
        model: {pretraining_epochs: 6, alpha: 0.02, max_memory_weights: 0, bottleneck: 32}
        train: {epochs: 18, lr: 0.004}
      grounded: {model: {penalty: 0.03}}
      grounded_best: {model: {penalty: 0.03}, train: {epochs: 12, lr: 0.01, trunk_lr: 0.003}}
      r2gen: {model: {patch_dropout: 0.0}}
      wcl: {model: {projection: 24}, train: {epochs: 3, lr: 0.001}}
      timer: {model: {trial_every: 10, unlikelihood_weight: 10000}, train: {epochs: 3, lr: 0.001}}
      cmn: {model: {slots: 64, top_k: 8, patch_dropout: 0.0}}
      cmm_rl: {model: {slots: 64, top_k: 8, patch_dropout: 0.0}}
      rrg: {model: {layers: 1}}
      ratchet: {train: {warmup: 0.5, search: {beam: 1}}}
      metransformer: {model: {experts: 3, bilinear_layers: 1}}
      dcl: {model: {nodes: 48, projection: 24, queue: 256, graph_layers: 1, momentum: 0.95}}
      align_transformer: {model: {patch_dropout: 0.0, pretraining_epochs: 3}}
      pure_transformer: {model: {patch_dropout: 0.0}}
      ppked: {model: {retrieved: 10, pretraining_epochs: 3}}
      kgae: {model: {nodes: 64, bank: 128, alignment_epochs: 6, reconstruction_epochs: 3}}
      clinical_bert: {model: {pretraining_epochs: 3}}
      ita: {model: {layers: 1}}
      hub_vlm: {train: {epochs: 2, batch_size: 4, lr: 5.0e-4, trunk_lr: 1.0e-4, schedule: linear, warmup: 0.05}}
      language_model: {model: {name: tiny, image_grid: 4}, train: {trunk_lr: 0.003}}
  small:
    trunk: {name: facebook/dinov2-small}
    model: {width: 128, heads: 4, layers: 3, feed_forward: 256, encoder_layers: 1, encoder_feed_forward: 256, dropout: 0.1}
    train: {epochs: 16, batch_size: 32, lr: 0.002, clip: 1.0, schedule: cosine, patience: 1.0, select: nll, search: {length_penalty: 1.0}}
    methods:
      jima:
        model: {pretraining_epochs: 6, alpha: 0.003, max_memory_weights: 0, bottleneck: 64}
        train: {epochs: 10}
      grounded: {trunk: {name: dinov2-half}}
      grounded_best: &grounded_best
        trunk: {name: dinov2-half, grid: 18}
        train: {epochs: 5, batch_size: 16, lr: 0.002, trunk_lr: 5.0e-5, clip: 1.0, weight_decay: 0, amsgrad: false}
      r2gen: {model: {patch_dropout: 0.1}}
      wcl: {model: {projection: 64}, train: {epochs: 4, lr: 5.0e-4}}
      timer: {model: {trial_every: 10, unlikelihood_weight: 10000}, train: {epochs: 4, lr: 5.0e-4}}
      cmn: {model: {slots: 256, top_k: 16, patch_dropout: 0.1}}
      cmm_rl: {model: {slots: 256, top_k: 16, patch_dropout: 0.1}}
      rrg: {model: {layers: 1, feed_forward: 512}, train: {search: {beam: 2}}}
      ratchet: {train: {warmup: 0.5, search: {beam: 1}}}
      metransformer: {model: {experts: 3, layers: 2}}
      dcl: {model: {nodes: 64, projection: 64, queue: 1024, momentum: 0.98, graph_attention_lr: 1.0e-4}}
      align_transformer: {model: {pretraining_epochs: 3}}
      ppked: {model: {pretraining_epochs: 3}}
      kgae: {model: {bank: 512, alignment_epochs: 4, reconstruction_epochs: 4}}
      clinical_bert: {model: {pretraining_epochs: 4}}
      ita: {model: {layers: 1}}
      hub_vlm: {train: {epochs: 3, batch_size: 4, lr: 5.0e-4, trunk_lr: 1.0e-4, schedule: linear, warmup: 0.05}}
      language_model:
        model: {image_grid: 3}
        train: {epochs: 1, batch_size: 4, lr: 0.001, schedule: noam, warmup: 0.1, search: {beam: 1}}
  paper:
    trunk: {name: timm/resnet50.a1_in1k, fine_tune: true}
    model: {width: 512, heads: 8, layers: 12, feed_forward: 512, encoder_layers: 3, encoder_feed_forward: 2048, dropout: 0.1}
    train: {epochs: 60, batch_size: 64, lr: 1.0e-4, trunk_lr: 2.0e-5, schedule: step, decay: 0.1, decay_stages: 3,
            batches: random, select_protocol: r2gen}
    methods:
      token_mixer:
        model: {convolution_lr: 2.0e-5, mixing_rounds: 9, text_norm: post}
        train: {init: xavier, clip_value: 0.1}
      grounded: {trunk: {name: dinov2-half}}
      grounded_best: *grounded_best
      hub_vlm:
        train: {epochs: 3, batch_size: 16, lr: 2.0e-4, trunk_lr: 2.0e-5, schedule: linear, warmup: 0.1, clip: 1.0, select: nll}
      # From here on, the views and schedules are those for IU X-Ray. docs/methods.md gives MIMIC-CXR's.
      r2gen:
        trunk: {name: timm/resnet101.tv_in1k}
        model: {layers: 3, encoder_feed_forward: 512}
        train:
          <<: &r2gen_code {batch_size: 16, views: fused, init: xavier, optimizer: adam, clip_value: 0.1, trunk_lr: 5.0e-5}
          epochs: 100
          decay_stages: 2
          patience: 0.5
      jima:
        trunk: {name: timm/resnet101.tv_in1k}
        model: {pretraining_epochs: 30, layers: 3, encoder_feed_forward: 512, alpha: 4.0e-4}
        train: {<<: *r2gen_code, epochs: 70, lr: 1.0e-5, trunk_lr: 4.0e-4, decay: 0.8, decay_stages: null}
      wcl: {train: {<<: *r2gen_code, epochs: 30, decay: 0.8, decay_stages: null}}
      timer: {train: {<<: *r2gen_code, epochs: 30, decay: 0.8, decay_stages: null}}
      cmn:
        trunk: {name: timm/resnet101.tv_in1k}
        model: {layers: 3, encoder_feed_forward: 512}
        train: &cmn_code
          {<<: *r2gen_code, clip_value: 0.0, epochs: 100, lr: 5.0e-4, trunk_lr: 1.0e-4, beta2: 0.98, decay: 0.8, decay_stages: 10, patience: 0.5}
      cmm_rl:
        trunk: {name: timm/resnet101.tv_in1k}
        model: {layers: 3, encoder_feed_forward: 512}
        train: {<<: *cmn_code, schedule: noam, warmup: 5}
      rrg:
        trunk: {name: timm/densenet121.tv_in1k}
        model: {width: 768, heads: 12, layers: 1, feed_forward: 3072}
        train: {batch_size: 16, views: fused, search: {beam: 2}}
      language_model:
        trunk: {fine_tune: false}
        train: {epochs: 15, batch_size: 8, lr: 2.0e-4, clip: 1.0, schedule: cosine, warmup: 0.1, batches: by_length, select: nll}
      ratchet:
        trunk: {name: timm/densenet121.tv_in1k}
        model: {layers: 6, feed_forward: 2048, dropout: 0.2}
        train: {epochs: 20, batch_size: 16, beta2: 0.98, schedule: noam, warmup: 0.5, search: {beam: 1}}
      metransformer:
        trunk: {name: google/vit-base-patch16-224, grid: 14}
        model: {width: 768, layers: 2, encoder_layers: 1}
        train: {epochs: 20, batch_size: 16, trunk_lr: 1.0e-4, schedule: constant}
      dcl:
        trunk: {name: google/vit-base-patch16-224, grid: 14}
        model: {width: 768, heads: 6, feed_forward: 3072, encoder_feed_forward: 1024, queue: 1380}
        train: {epochs: 50, batch_size: 8, lr: 1.0e-5, trunk_lr: 1.0e-5, schedule: constant}
      pure_transformer:  # two of its three layers lie in the trunk
        trunk: {name: timm/vit_medium_patch32_clip_224, weights: random, blocks: 2, image_size: 448, grid: 14}
        model: {layers: 3, encoder_layers: 1}
        train: {epochs: 30, batch_size: 16, trunk_lr: 5.0e-5, schedule: constant}
      align_transformer: &as_r2gen
        model: {layers: 3, encoder_feed_forward: 512}
        train: {epochs: 100, batch_size: 16, trunk_lr: 5.0e-5, decay_stages: 2, patience: 0.5}
      ppked: {<<: *as_r2gen, trunk: {name: timm/resnet152.tv_in1k}}
      kgae: {<<: *as_r2gen, model: {width: 256, layers: 3, encoder_feed_forward: 512}}
      clinical_bert:
        <<: *as_r2gen
        trunk: {name: timm/densenet121.tv_in1k}
        model: {width: 768, heads: 12, feed_forward: 3072}
      ita: {<<: *as_r2gen, trunk: {name: timm/resnet101.tv_in1k}}
      ramt: {<<: *as_r2gen, trunk: {name: timm/densenet121.tv_in1k}}

groups:
  - # floors
    constant: {method: constant, title: Constant report, tables: [floors], trunk: {fine_tune: false}}
    nearest_neighbour: {method: nearest_neighbour, title: Nearest neighbour, tables: [floors], trunk: {fine_tune: false}}

  - # table4
    text_to_text: {method: token_mixer, title: Text-to-text, tables: [table4], model: {decoder: first_layer, objective: t}}
    baseline: {method: token_mixer, title: Baseline, tables: [table4], model: {decoder: first_layer, objective: v}}
    tailored_decoder: {method: token_mixer, title: + tailored decoder, tables: [table4], model: {objective: v}}
    alternative_training: {method: token_mixer, title: + alternative training, tables: [table4], model: {decoder: first_layer}}
    token_mixer: {method: token_mixer, title: Token-Mixer, tables: [table4, table5]}

  - # table5
    tm_pretrained_text:
      method: token_mixer
      title: Pretrained text encoder
      tables: [table5]
      sizes:
        tiny: {model: {text_encoder: training_reports}}
        small: {model: {text_encoder: sentence-transformers/all-MiniLM-L6-v2}}
        paper: {model: {text_encoder: google-bert/bert-base-uncased}}
    tm_cross_attention: {method: token_mixer, title: Transformer decoder, tables: [table5], model: {decoder: cross_attention}}
    tm_v_or_t: {method: token_mixer, title: L(V) or L(T), tables: [table5], model: {objective: v_or_t}}
    tm_v_plus_t: {method: token_mixer, title: L(V) + L(T), tables: [table5], model: {objective: v_plus_t}}
    tm_mixed_only: {method: token_mixer, title: L(Yv) + L(Yt), tables: [table5], model: {objective: mixed_only}}
    tm_lambda_0: {method: token_mixer, title: λ = 0%, tables: [table5], model: {mixing_ratio: 0.0}}
    tm_lambda_25: {method: token_mixer, title: λ = 25%, tables: [table5], model: {mixing_ratio: 0.25}}
    tm_lambda_50: {method: token_mixer, title: λ = 50%, tables: [table5], model: {mixing_ratio: 0.5}}
    tm_lambda_75: {method: token_mixer, title: λ = 75%, tables: [table5], model: {mixing_ratio: 0.75}}
    tm_lambda_100: {method: token_mixer, title: λ = 100%, tables: [table5], model: {mixing_ratio: 1.0}}

  - # jima
    jima: {method: jima, title: JIMA, tables: [jima]}
    jima_no_task1: {method: jima, title: JIMA without task 1, tables: [jima], model: {without_task: 1}}
    jima_no_task2: {method: jima, title: JIMA without task 2, tables: [jima], model: {without_task: 2}}
    jima_no_task3: {method: jima, title: JIMA without task 3, tables: [jima], model: {without_task: 3}}

  - # consensus: these train nothing. See docs/decoding.md.
    baseline_consensus: {model_of: baseline, decode: {strategy: consensus}, title: "Baseline, consensus", tables: [table4]}
    token_mixer_consensus: {model_of: token_mixer, decode: {strategy: consensus}, title: "Token-Mixer, consensus", tables: [table4]}
    jima_consensus: {model_of: jima, decode: {strategy: consensus}, title: "JIMA, consensus", tables: [jima]}

  - # ours
    grounded:
      method: grounded
      title: Grounded
      tables: [ours]
      trunk: {fine_tune: false}
      train: {views: fused}

  - # grounded_best: with all that helps. It reads any indication, and learns from any extra studies.
    grounded_best:
      method: grounded_best
      title: Grounded, best
      tables: [ours]
      context: [indication]
      train: {views: fused, extra_data: auto, schedule: linear, warmup: 0.5, keep: last, select: clinical_f1_macro_hedged}

  - # grounded_rad_dino: untested, since we have not been able to get RAD-DINO's weights
    grounded_rad_dino:
      method: grounded
      title: Grounded on RAD-DINO
      tables: [ours]
      note: This recipe has never been run with the real weights of RAD-DINO.
      context: [indication]
      trunk: {name: rad-dino, grid: 6, fine_tune: false}
      model: {incidental: true}
      train: {views: fused, extra_data: auto}

  - # extra_data: needs a split_file that leaves studies out, as R2Gen's does of IU X-Ray
    grounded_extra:
      method: grounded
      title: Grounded, extra data
      tables: [ours]
      trunk: {fine_tune: false}
      train: {views: fused, extra_data: true}
    grounded_informed:
      method: grounded
      title: Grounded, extra data and indication
      tables: [ours]
      context: [indication]
      trunk: {fine_tune: false}
      train: {views: fused, extra_data: true}

  - # language_model: a random one at `tiny` size, and SmolLM2-135M above it
    language_model: {method: language_model, title: Language model, tables: [pretrained]}

  - # hub_vlm: downloads its model at every size
    hub_vlm:
      method: hub_vlm
      title: SmolVLM-256M
      tables: [pretrained]
      model: {processor: {do_image_splitting: false}}  # one tile of 512 pixels in place of 17
      train: {search: {beam: 1}}

  - # tuned_vlm: the same model with LoRA
    tuned_vlm:
      method: hub_vlm
      title: SmolVLM-256M, tuned
      tables: [pretrained]
      model: {tuning: lora, image_size: 512, processor: {do_image_splitting: false}, lora_rank: 16, lora_alpha: 32}
      train: {search: {beam: 1}}

  - # table8
    image_to_text: {method: token_mixer, title: Image-to-text, tables: [table8], model: {decoder: cross_attention, objective: v}}
    text_to_text_cross: {method: token_mixer, title: Text-to-text, tables: [table8], model: {decoder: cross_attention, objective: t}}

  - # jima_rates: at `paper` size, `jima` itself has the printed ones
    jima_printed_rates:
      method: jima
      title: JIMA, printed rates
      tables: [jima]
      model: {alpha: 4.0e-4}
      train: {lr: 1.0e-5, trunk_lr: 4.0e-4, schedule: step, decay: 0.8, decay_stages: null}
    jima_code_rates:
      method: jima
      title: JIMA, its code's rates
      tables: [jima]
      model: {alpha: 4.0e-4}
      train: {lr: 1.0e-4, trunk_lr: 5.0e-5, schedule: step, decay: 0.1, decay_stages: 2}

  - # peers: with those under continued_groups
    r2gen: {method: r2gen, title: R2Gen, tables: [peers]}
    cmn: {method: cmn, title: CMN, tables: [peers]}
    ratchet: {method: ratchet, title: RATCHET, tables: [peers]}
    cmm: {method: cmm_rl, title: CMM}
    rrg_nll: {method: rrg, title: RRG (NLL)}

  - # approximations
    metransformer: {method: metransformer, title: METransformer (approx.), tables: [peers]}
    dcl: {method: dcl, title: DCL (approx.), tables: [peers]}
    align_transformer: {method: align_transformer, title: AlignTransformer (approx.), tables: [peers]}
    pure_transformer: {method: pure_transformer, title: Pure Transformer (approx.), tables: [peers]}
    ppked: {method: ppked, title: PPKED (approx.), tables: [peers], trunk: {fine_tune: false}}
    kgae: {method: kgae, title: KGAE (approx.), tables: [peers]}
    clinical_bert: {method: clinical_bert, title: Clinical-BERT (approx.), tables: [peers]}
    ita: {method: ita, title: ITA (approx.), tables: [peers]}
    ramt: {method: ramt, title: RAMT (approx.), tables: [peers]}

continued_groups:
  - # peers_continued: in params.yaml: {name: wcl, start_from: r2gen}, and so on
    - {name: wcl, start_from: r2gen, method: wcl, title: WCL, tables: [peers]}
    - {name: timer, start_from: r2gen, method: timer, title: TIMER, tables: [peers]}
    - name: cmm_rl
      start_from: cmm
      title: CMM+RL
      tables: [peers]
      train: {rewards: {bleu4: 0.99}, select: reward}
      sizes:
        tiny: {train: {epochs: 4, lr: 3.0e-4}}
        small: {train: {epochs: 4, lr: 1.0e-4}}
        paper: {train: {epochs: 200, batch_size: 10, lr: 1.0e-5, trunk_lr: 1.0e-6, schedule: constant, warmup: 0}}
    - name: rrg
      start_from: rrg_nll
      title: RRG
      tables: [peers]
      train: {select: reward}
      sizes:  # below `paper` size, substitutes stand in for the outside models, and the tables say so
        tiny: {train: {epochs: 4, lr: 3.0e-4, rewards: {bleu4: 0.495, clinical_f1: 0.495}}}
        small: {train: {epochs: 2, lr: 1.0e-4, rewards: {bertscore: 0.495, clinical_f1: 0.495}}}
        paper: {train: {epochs: 30, lr: 5.0e-5, schedule: constant, rewards: {bertscore: 0.495, radgraph: 0.495}}}

  - # grpo: in params.yaml: {name: token_mixer_grpo, start_from: token_mixer}
    - name: token_mixer_grpo
      start_from: token_mixer
      title: Token-Mixer, GRPO
      tables: [ours]
      train: {rewards: {finding_credit: 1.0, rouge_l: 0.2}, group_size: 8, kl_weight: 0.01, select: reward}
      sizes:
        tiny: {train: {epochs: 2, lr: 3.0e-4}}
        small: {train: {epochs: 4, batch_size: 16, lr: 3.0e-4}}
        paper: {train: {epochs: 10, batch_size: 16, lr: 1.0e-5, trunk_lr: 1.0e-6, schedule: constant}}
