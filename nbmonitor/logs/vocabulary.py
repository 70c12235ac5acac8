"""The words that logs use, in lower case. This is all that the reader knows about any project."""

import re
from typing import Literal

Split = Literal["train", "val", "test"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SPLITS: dict[str, Split] = {
    **dict.fromkeys(_words("train training trn tr tra trainset"), "train"),
    **dict.fromkeys(_words("val valid validation validate validating validated vali vld va vl dev"), "val"),
    **dict.fromkeys(_words("eval evaluation evaluate evaluating holdout heldout valset cv"), "val"),
    **dict.fromkeys(_words("test testing tst te testset"), "test"),
}

EPOCHS = _words("epoch epochs epo ep epc pass round e")
STEPS = _words(
    "step steps iter iters iteration iterations itr it update updates tick episode timesteps gstep"
)
BATCHES = _words("batch batches minibatch batchid b")
# `global_step` and `num_updates` count through the whole run.
GLOBAL = _words("global total num cur current")
COUNTER_FILLERS = _words("id idx index no number mini inner micro") | GLOBAL
# A counter's word after one of these is a setting or a speed: "max iter", "time per step".
NOT_COUNTING = _words(
    "per num number max min warmup best total skipped every last next each this accumulation"
)

# These do not change which metric a name means.
FILLERS = _words(
    "the a of on in at for is was are set data dataset value score model network net current cur this "
    "now total tot overall all global main final whole entire images samples examples result "
    "results metric metrics scalar stats summary one per over after with and percent pct reduced inner "
    "info phase using"
)
# Of two names for one metric, the one without these is the value of the step.
AVERAGES = _words("avg ave average averaged mean running run smoothed smooth moving cumulative cum epoch")

_CRITERION = r"(?:ce|crossentropy|correct|avg|xent|xentropy|nll|log|lm|mlm|ctc|bce|mse|l1)"
LOSS = re.compile(r"(?:lm)?(?:loss|losses|cost|ls)")
CRITERION = re.compile(
    rf"{_CRITERION}loss|loss{_CRITERION}|(?:binary)?crossentropy|(?:binary|multi|m)logloss|xent|nll|objective|objv"
)
_ACCURACY = r"(?:(?:sparse)?categorical|binary|multiclass|classification)?(?:acc|accu|accuracy|accuracies)"
TOP1 = re.compile(rf"{_ACCURACY}(?:top1|0?1)?|top1(?:{_ACCURACY})?|prec(?:ision)?(?:top)?1|top1prec")
TOP5 = re.compile(rf"{_ACCURACY}(?:top5|0?5)|top5(?:{_ACCURACY})?|prec(?:top)?5|(?:sparse)?topk{_ACCURACY}")
ERROR1 = re.compile(r"err(?:or)?(?:rate|1|top1)|top1err(?:or)?(?:rate)?|classificationerror")
ERROR5 = re.compile(r"err(?:or)?(?:5|top5)|top5err(?:or)?(?:rate)?")
MACHINERY = {
    "lr": re.compile(
        r"(?:last|base|opt0?|optim0?|optimizer|group0)?(?:lr|lrs|learningrate|learnrate|lrate)"
        r"(?:adamw?|sgd)?(?:0|pg0|group0)?"
    ),
    "loss_scale": re.compile(r"(?:amp)?lossscaler?|gradscale"),
    "grad_norm": re.compile(r"(?:g|grad|gradient|grads)?norm|grdn(?:orm)?"),
    "skipped": re.compile(r"numberskipped"),
}

# A line with a counter and one of these is a report of training, even with no loss or accuracy.
QUALITIES = _words(
    "loss ppl perplexity bleu rouge wer cer map map50 iou miou dice f1 auc auroc psnr ssim fid mse rmse mae "
    "reward return acc accuracy precision recall elbo kl bpc bpd error err rec"
)
# Clocks, sizes and the like: true, but nothing to draw.
BOOKKEEPING = _words(
    "time times eta elapsed remaining took duration runtime wall sec secs second seconds ms dt mem memory "
    "vram cuda device gpu pid rank size instances images samples examples tokens parameters params num "
    "number version shape dtype line py seed fold timestamp date data to from by than flos"
)
SETTINGS = re.compile(
    r"namespace\(|batch.?size|weight.?decay|momentum|workers|\bseed|epochs\b|dropout|optimizer|warm.?up| --\w"
)
# A sentence about a value repeats one that was reported elsewhere.
PROSE = _words(
    "best saving saved save improved improve improvement decreased increased reducing setting adjusting "
    "restoring restored loaded loading stopping previous lowest highest expected baseline"
)
ENDINGS = _words("end ended finished finish done complete completed took summary averaged")
LONGEST_HEADING = 12  # words
# A line that names a split with one of these does not announce that split's results.
NOT_A_HEADING = (
    _words(
        "size samples examples length len found files dir path creating building preparing using number "
        "shape skipping skip no download downloading every will"
    )
    | PROSE
)
RESUMING = re.compile(
    r"resum(?:e|ed|ing)\b(?!\W{0,4}(?:none|false|null|$))|restart|requeu|load(?:ed|ing) checkpoint"
)

# Longer words first.
TRANSLATIONS = {
    "训练次数": "step", "迭代次数": "step", "学习率": "lr", "准确率": "accuracy", "正确率": "accuracy",
    "准确度": "accuracy", "精度": "accuracy", "损失函数": "loss", "损失值": "loss", "损失": "loss",
    "训练集": "train", "训练": "train", "验证集": "val", "验证": "val", "校验": "val",
    "最优": "best", "保存": "saved", "イテレーション": "step", "测试集": "test", "测试": "test",
    "平均": "avg", "最佳": "best", "最好": "best", "最高": "best", "批次": "batch", "迭代": "step",
    "轮次": "epoch", "轮数": "epoch", "轮": "epoch", "周期": "epoch", "步": "step", "耗时": "time",
    "損失": "loss", "正解率": "accuracy", "エポック": "epoch", "訓練": "train", "検証": "val",
    "テスト": "test", "손실": "loss", "정확도": "accuracy", "에포크": "epoch", "에폭": "epoch",
    "훈련": "train", "학습": "train",
    "검증": "val", "테스트": "test", "época": "epoch", "epoca": "epoch", "époque": "epoch", "epoche": "epoch",
    "эпоха": "epoch", "pérdida": "loss", "perda": "loss", "perte": "loss", "verlust": "loss",
    "acurácia": "accuracy", "genauigkeit": "accuracy", "точность": "accuracy",
}  # fmt: skip

# Output with none of these is not read at all, which spares a cell the reader's import.
SIGN_OF_TRAINING = re.compile(
    rf"loss|cost|acc(?![a-t])|epoch|overflow|top.?[15]|entropy|prec@|{'|'.join(TRANSLATIONS)}"
    rf"|(?<![a-z])(?:{'|'.join(sorted(QUALITIES))}|lr|xent|nll|learn)(?![a-z])"
)
