# The pipeline's settings. docs/settings.md lists the keys that are left at their defaults here.
dataset: demo  # one of `datasets`, below
size: tiny     # tiny, small (real data on a laptop) or paper (a GPU)
seeds: [0]     # always a list; the papers' protocol is [0, 1, 2]

# What runs. presets.yaml defines these names and more, such as the peers r2gen, cmn and ratchet.
# Change one:    baseline: {train: {lr: 0.001}}
# Add your own:  wide: {method: token_mixer, model: {width: 96}}
experiments:
  constant: {}              # the floors
  nearest_neighbour: {}
  text_to_text: {}          # Token-Mixer's Table IV
  baseline: {}
  tailored_decoder: {}
  alternative_training: {}
  token_mixer: {}
  tm_pretrained_text: {}    # its Table V
  tm_cross_attention: {}
  tm_v_or_t: {}
  tm_v_plus_t: {}
  tm_mixed_only: {}
  tm_lambda_0: {}
  tm_lambda_25: {}
  tm_lambda_50: {}
  tm_lambda_75: {}
  tm_lambda_100: {}
  jima: {}                  # JIMA and its ablations
  jima_no_task1: {}
  jima_no_task2: {}
  jima_no_task3: {}
  baseline_consensus: {}    # the same models, decoded by consensus
  token_mixer_consensus: {}
  jima_consensus: {}
  grounded: {}              # ours

# Runs that start from one of those, as in [{name: wcl, start_from: r2gen}]. See docs/experiments.md.
continued: []

# These three apply to every experiment, over its size's values.
trunk: {}   # as in {fine_tune: true}
train: {}   # as in {epochs: 10, select: cider}
decode: {}  # as in {strategy: consensus}; for the scored reports and the saved models, and it retrains nothing

repeat: {experiments: [], seeds: []}  # further seeds for some experiments only
folds: 0  # 5 also cross-validates every experiment, outside the test split

datasets:
  demo: {studies: 1000, max_length: 48, labeller: rules}  # synthetic chest phantoms, drawn here
  iu_xray:
    path: null        # null downloads the official archives
    split_file: null  # R2Gen's annotation.json gives the standard split
    extra_data: true  # keeps the studies that it leaves out, for grounded_best
    max_length: 60
    min_count: 3
    labeller: rules
  mimic_cxr: {path: null, reports: null, max_length: 100, min_count: 10, labeller: rules, watch: tables}
  chexpert_plus: {path: null, min_count: 10, labeller: rules}
  rexgradient: {path: null, min_count: 10, labeller: rules}
  padchest_gr: {path: null, min_count: 3, labeller: rules}
  bladder: {path: null, max_length: 60, min_count: 3, labeller: bladder}
  ultrasound_thyroid: &ultrasound  # `path` is the authors' folder Data
    {path: null, format: ultrasound_thyroid, words: "jieba:key_technical_words.txt", min_count: 1, labeller: none}
  ultrasound_breast: {<<: *ultrasound, format: ultrasound_breast}
  ultrasound_liver: {<<: *ultrasound, format: ultrasound_liver}

scoring:
  splits: [val, test]
  protocols: [strict, r2gen]
  metrics: [bleu, meteor, rouge_l, cider, clinical, token_f1, finding_f1, finding_auc, nll, image_gain, image_match]
  baseline: baseline  # the experiment that the others are tested against
tables:
  split: null  # test where it is scored
  protocol: strict
  digits: 3
  follow: token_mixer  # whose validation scores `dvc exp show` lists
hardware: {device: auto, threads: null}
retrain: {experiment: token_mixer, cron: "0 2 * * 0", timezone: UTC}  # `python -m pipeline`: Sundays at 02:00

presets: true  # the sizes and the named experiments come from presets.yaml

# That `a` is better than `b`. Each gets a verdict if both run, with two seeds or more. See docs/experiments.md.
claims:
  - &claim
    table: table4
    a: token_mixer
    b: baseline
    metric: [nll, image_gain, bleu4]
    margin: {nll: 1%, image_gain: 20%, bleu4: 10%}  # a smaller gain does not matter
  - {<<: *claim, a: tailored_decoder}
  - {<<: *claim, a: alternative_training}
  - {<<: *claim, table: table5, b: tm_v_or_t}
  - {<<: *claim, table: table5, b: tm_v_plus_t}
  - {<<: *claim, table: table5, b: tm_mixed_only}
  - {<<: *claim, table: table5, b: tm_lambda_0}
  - {<<: *claim, table: table5, b: tm_lambda_100}
  - {<<: *claim, table: jima, a: jima, b: jima_no_task1}
  - {<<: *claim, table: jima, a: jima, b: jima_no_task2}
  - {<<: *claim, table: jima, a: jima, b: jima_no_task3}
