"""Turns `id id ...<TAB>id:1 id:1 ...<TAB>label` lines into MultiSlot text, for ctr_dataset.py."""

from slotgraph import fleet


class ClickReader(fleet.MultiSlotDataGenerator):
    """Yields one example for each line."""

    def generate_sample(self, line):
        def samples():
            deep, wide, label = line.rstrip("\r\n").split("\t")
            yield [
                ("dnn_data", [int(token) for token in deep.split()]),
                ("lr_data", [int(token.partition(":")[0]) for token in wide.split()]),
                ("click", [int(label)]),
            ]

        return samples


if __name__ == "__main__":
    ClickReader().run_from_stdin()
