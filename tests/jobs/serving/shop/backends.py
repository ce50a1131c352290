from yatta.django import Backend


class Audited(Backend):
    pass
