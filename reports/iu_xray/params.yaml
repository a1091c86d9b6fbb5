# The plan of this record, fixed before any of its test scores. docs/reproduction.md has the command.
# "Our search" is the consensus with its default settings, which were chosen on validation.
dataset: iu_xray
size: small

record:  # each group is run and scored by itself, with seeds from 0
  floors: {experiments: [constant, constant_of_all, nearest_neighbour]}
  plain: {seeds: 5, experiments: [baseline, baseline_consensus]}
  both_components: {seeds: 5, experiments: [token_mixer, token_mixer_consensus, token_mixer_pooled]}
  one_component: {seeds: 5, experiments: [tailored_decoder, alternative_training]}
  ceiling: {seeds: 5, experiments: [text_to_text]}
  ours: {seeds: 3, experiments: [grounded]}
  our_best: {experiments: [grounded_best]}
  rewarded: {seeds: 3, experiments: [token_mixer_grpo]}
  curriculum: {seeds: 3, experiments: [jima, jima_consensus]}
  jima_tasks: {seeds: 3, experiments: [jima_no_task1, jima_no_task2, jima_no_task3]}
  table5:
    seeds: 3
    experiments: [tm_pretrained_text, tm_cross_attention, tm_v_or_t, tm_v_plus_t, tm_mixed_only,
                  tm_lambda_0, tm_lambda_25, tm_lambda_50, tm_lambda_75, tm_lambda_100]
  peers: {experiments: [r2gen, cmn, ratchet, wcl, timer, cmm_rl, rrg]}
  approximations:
    experiments: [metransformer, dcl, align_transformer, pure_transformer, ppked, kgae, clinical_bert, ita, ramt]
  pretrained: {experiments: [language_model]}
  tuned: {experiments: [tuned_vlm]}

datasets:
  iu_xray: {split_file: "R2Gen's annotation.json", extra_data: true, max_length: 60, min_count: 3, labeller: rules}

scoring:
  splits: [test]
  protocols: [strict, r2gen]
  metrics: [bleu, meteor, rouge_l, cider, clinical, nll, image_gain, image_match, finding_f1, false_findings,
            finding_auc, rexrank_bleu2, rexrank_bertscore]
  baseline: baseline
tables: {protocol: strict}
hardware: {device: cpu, threads: 1}  # either changes the rounding, and so the runs

# Each component's claim is judged by the likelihoods, and in BLEU-4 with the published gap as its margin.
claims:
  - &likelihood {metric: [nll, image_gain], margin: {nll: 1%, image_gain: 20%}, table: table4, a: token_mixer, b: baseline}
  - &bleu4 {metric: bleu4, protocol: r2gen, table: table4, a: token_mixer, b: baseline, published: 0.034}
  - {<<: *likelihood, table: table4, a: tailored_decoder, b: baseline}
  - {<<: *bleu4, table: table4, a: tailored_decoder, b: baseline, published: 0.013}
  - {<<: *likelihood, table: table4, a: alternative_training, b: baseline}
  - {<<: *bleu4, table: table4, a: alternative_training, b: baseline, published: 0.017}
  - {<<: *likelihood, table: table4, a: token_mixer, b: tailored_decoder}
  - {<<: *bleu4, table: table4, a: token_mixer, b: tailored_decoder, published: 0.021}
  - {<<: *likelihood, table: table4, a: token_mixer, b: alternative_training}
  - {<<: *bleu4, table: table4, a: token_mixer, b: alternative_training, published: 0.017}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_pretrained_text}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_pretrained_text, published: 0.008}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_cross_attention}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_cross_attention, published: 0.017}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_v_or_t}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_v_or_t, published: 0.019}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_v_plus_t}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_v_plus_t, published: 0.024}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_mixed_only}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_mixed_only, published: 0.05}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_lambda_0}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_lambda_0, published: 0.02}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_lambda_25}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_lambda_25, published: 0.014}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_lambda_50}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_lambda_50, published: 0.009}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_lambda_75}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_lambda_75, published: 0.019}
  - {<<: *likelihood, table: table5, a: token_mixer, b: tm_lambda_100}
  - {<<: *bleu4, table: table5, a: token_mixer, b: tm_lambda_100, published: 0.025}
  - {<<: *likelihood, table: jima, a: jima, b: jima_no_task1}
  - {<<: *bleu4, table: jima, a: jima, b: jima_no_task1, published: 0.01}
  - {<<: *likelihood, table: jima, a: jima, b: jima_no_task2}
  - {<<: *bleu4, table: jima, a: jima, b: jima_no_task2, published: 0.008}
  - {<<: *likelihood, table: jima, a: jima, b: jima_no_task3}
  - {<<: *bleu4, table: jima, a: jima, b: jima_no_task3, published: 0.023}
  - {<<: *bleu4, table: ceiling, a: text_to_text, b: token_mixer, published: 0.510}
  - {<<: *bleu4, table: peers, a: token_mixer, b: [r2gen, cmn, ratchet, cmm_rl], published: 0.020}
  - {<<: *bleu4, table: peers, a: jima, b: [r2gen, cmn, wcl, cmm_rl, rrg, timer], published: 0.017}
  - {<<: *likelihood, table: peers, a: token_mixer, b: [r2gen, cmn, ratchet, cmm_rl]}
  - {<<: *likelihood, table: peers, a: jima, b: [r2gen, cmn, wcl, cmm_rl, rrg, timer]}
  - &ours {table: ours, a: grounded, b: token_mixer, metric: [clinical_f1_macro, finding_f1]}
  - {<<: *ours, b: nearest_neighbour}
  - {table: ours, a: grounded_best, b: grounded, metric: [clinical_f1_macro_hedged, finding_auc]}
  - {table: ours, a: grounded_best, b: constant_of_all, metric: rexrank_bertscore}
  - {table: ours, a: token_mixer_grpo, b: token_mixer, metric: finding_f1}
  - &search {table: searches, a: baseline_consensus, b: baseline, metric: finding_f1}
  - {<<: *search, a: token_mixer_consensus, b: token_mixer}
  - {<<: *search, a: jima_consensus, b: jima}
  - &against_constant {table: searches, a: token_mixer_consensus, b: constant_of_all, metric: bleu4, protocol: r2gen}
  - {<<: *against_constant, a: token_mixer_pooled}
  - {table: pretrained, a: tuned_vlm, b: constant, metric: finding_f1}

sizes:
  small:
    trunk: {name: facebook/dinov2-small}
    model: {width: 128, heads: 4, layers: 3, feed_forward: 256, encoder_layers: 1, encoder_feed_forward: 256, dropout: 0.1}
    train: {epochs: 16, batch_size: 32, lr: 0.002, clip: 1.0, schedule: cosine, patience: 1.0, select: nll, search: {length_penalty: 1.0}}
    methods:
      jima:
        model: {pretraining_epochs: 6, alpha: 0.003, max_memory_weights: 0, bottleneck: 64}
        train: {epochs: 10}
      grounded: {trunk: {name: dinov2-half}}
      grounded_best:
        trunk: {name: dinov2-half, grid: 18}
        train: {epochs: 5, batch_size: 16, lr: 0.002, trunk_lr: 5.0e-5, clip: 1.0, weight_decay: 0, amsgrad: false, precision: bfloat16}
      hub_vlm: {train: {epochs: 3, batch_size: 4, lr: 5.0e-4, trunk_lr: 1.0e-4, schedule: linear, warmup: 0.05}}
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
      language_model:
        model: {image_grid: 3}
        train: {epochs: 1, batch_size: 4, lr: 0.001, schedule: noam, warmup: 0.1, search: {beam: 1}}

experiments:
  constant: {method: constant, title: Constant report, tables: [floors], trunk: {fine_tune: false}}
  constant_of_all:
    {method: constant, title: "Constant report, of all", tables: [floors], model: {candidates: 2069}, trunk: {fine_tune: false}}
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
  grounded:
    method: grounded
    title: Grounded
    tables: [ours]
    trunk: {fine_tune: false}
    train: {views: fused}
  grounded_best:
    method: grounded_best
    title: Grounded, best
    tables: [ours]
    context: [indication]
    train: {views: fused, extra_data: auto, schedule: linear, warmup: 0.5, keep: last, select: clinical_f1_macro_hedged}
  baseline_consensus: &consensus {model_of: baseline, decode: {strategy: consensus}, title: "Baseline, consensus", tables: [table4]}
  token_mixer_consensus: {<<: *consensus, model_of: token_mixer, title: "Token-Mixer, consensus"}
  token_mixer_pooled: {<<: *consensus, model_of: token_mixer, pool_seeds: true, title: "Token-Mixer, consensus of five models"}
  jima_consensus: {<<: *consensus, model_of: jima, title: "JIMA, consensus", tables: [jima]}
  tuned_vlm:
    method: hub_vlm
    title: SmolVLM-256M, tuned
    tables: [pretrained]
    model: {tuning: lora, image_size: 512, processor: {do_image_splitting: false}, lora_rank: 16, lora_alpha: 32, dtype: bfloat16}
    train: {search: {beam: 1}, precision: bfloat16}
  language_model: {method: language_model, title: Language model, tables: [pretrained]}
  r2gen: {method: r2gen, title: R2Gen, tables: [peers]}
  cmn: {method: cmn, title: CMN, tables: [peers]}
  ratchet: {method: ratchet, title: RATCHET, tables: [peers]}
  cmm: {method: cmm_rl, title: CMM}
  rrg_nll: {method: rrg, title: RRG (NLL)}
  metransformer: {method: metransformer, title: METransformer (approx.), tables: [peers]}
  dcl: {method: dcl, title: DCL (approx.), tables: [peers]}
  align_transformer: {method: align_transformer, title: AlignTransformer (approx.), tables: [peers]}
  pure_transformer: {method: pure_transformer, title: Pure Transformer (approx.), tables: [peers]}
  ppked: {method: ppked, title: PPKED (approx.), tables: [peers], trunk: {fine_tune: false}}
  kgae: {method: kgae, title: KGAE (approx.), tables: [peers]}
  clinical_bert: {method: clinical_bert, title: Clinical-BERT (approx.), tables: [peers]}
  ita: {method: ita, title: ITA (approx.), tables: [peers]}
  ramt: {method: ramt, title: RAMT (approx.), tables: [peers]}

continued:
  - name: token_mixer_grpo
    start_from: token_mixer
    title: Token-Mixer, GRPO
    tables: [ours]
    train: {rewards: {finding_credit: 1.0, rouge_l: 0.2}, group_size: 8, kl_weight: 0.01, select: reward, epochs: 4, batch_size: 16, lr: 3.0e-4}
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
