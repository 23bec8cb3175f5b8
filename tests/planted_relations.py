"""A model that recalls in three known steps.

In layer 1, one head moves the relation's word to the last token, and one neuron for each relation passes it on. In
layer 2, one head moves the subject there, and the MLP looks the two up.
"""

import itertools

import torch
from planted import one_token_words
from tiny import adopt, make_hf

import relrecall as rr

HEAD, NEURONS = (1, 2), {"capital": (1, 5), "language": (1, 17), "currency": (1, 40)}
N_SUBJECTS = 8
SUBJECT_IN, RELATION_IN, SUBJECT, MOVED, RELATION, PLACE, ANSWER = (
    0,
    8,
    16,
    24,
    28,
    48,
    64,
)  # first dimensions

_all = one_token_words()
_words = (
    (token, word)
    for token, word in _all.items()
    if not any(other.lower() in word.lower() for other in _all.values() if other != word)
)
SUBJECTS, CUES, ENDINGS, ANSWERS = (
    dict(itertools.islice(_words, n)) for n in (N_SUBJECTS, 3, 3, 3 * N_SUBJECTS)
)


def relation_model():
    sizes = dict(n_embd=128, n_layer=3, n_head=4, n_inner=48)
    hf = make_hf("gpt2", **sizes, activation_function="relu", tie_word_embeddings=False)
    body, three = hf.transformer, torch.eye(3)
    with torch.no_grad():
        for weight in hf.parameters():
            weight.mul_(0.01 * (weight.ndim == 2))  # so that all else does a little
        for norm in (*(block.ln_1 for block in body.h), *(block.ln_2 for block in body.h), body.ln_f):
            norm.weight[:126] = 100
        body.wpe.weight[:, 126:] = torch.tensor([800, -800])  # these fix the scale, so a norm only centres
        body.wpe.weight[:16, PLACE : PLACE + 16] = torch.eye(16)
        body.wte.weight[list(SUBJECTS), SUBJECT_IN : SUBJECT_IN + N_SUBJECTS] = torch.eye(N_SUBJECTS)
        body.wte.weight[list(CUES), RELATION_IN : RELATION_IN + 3] = three
        body.wte.weight[list(ENDINGS), MOVED : MOVED + 3] = (
            three  # a last word that poses the relation itself
        )
        moves = ((HEAD, 1, RELATION_IN, MOVED, 3), ((2, 1), 2, SUBJECT_IN, SUBJECT, N_SUBJECTS))
        for (layer, head), back, source, end, size in moves:
            attention, unit = body.h[layer].attn, 32 * head
            query, key, value = attention.c_attn.weight.split(128, dim=1)
            query[PLACE : PLACE + 16, unit : unit + 16] = 100 * torch.eye(16).roll(-back, 1)
            key[PLACE : PLACE + 16, unit : unit + 16] = torch.eye(16)
            value[source : source + size, unit : unit + size] = torch.eye(size)
            attention.c_proj.weight[unit : unit + size, end : end + size] = torch.eye(size)
        for block in body.h:
            block.mlp.c_fc.bias.fill_(-1)  # or some other neuron would fire, if faintly, for one word alone
        passing, lookup = body.h[1].mlp, body.h[2].mlp
        for number, (_, neuron) in enumerate(NEURONS.values()):
            passing.c_fc.bias[neuron] = 0
            passing.c_fc.weight[MOVED + number, neuron] = passing.c_proj.weight[neuron, RELATION + number] = 1
        for neuron, (number, subject) in enumerate(itertools.product(range(3), range(N_SUBJECTS))):
            lookup.c_fc.weight[[RELATION + number, SUBJECT + subject], neuron] = 1
            lookup.c_fc.bias[neuron], lookup.c_proj.weight[neuron, ANSWER + neuron] = -1.4, 2
        hf.lm_head.weight[list(ANSWERS), ANSWER : ANSWER + len(ANSWERS)] = 8 * torch.eye(len(ANSWERS))
        hf.lm_head.weight[list(CUES), RELATION : RELATION + 3] = three
        hf.lm_head.weight[1, PLACE : PLACE + 16] = 2  # what it says where it recalls nothing
    return adopt(hf)


def relation_facts(*forms, words=CUES):
    """In each form, {} is the relation's word."""
    forms = forms or ("a [X] {} is", "in [X] {} was")
    places = itertools.product(NEURONS, SUBJECTS.values())
    rows = [
        dict(subject=subject, object=answer, relation=relation)
        for (relation, subject), answer in zip(places, ANSWERS.values(), strict=True)
    ]
    templates = {
        relation: [form.format(word) for form in forms]
        for relation, word in zip(NEURONS, words.values(), strict=True)
    }
    return rr.load_facts(rows, templates=templates)
