"""Tiny made-up data, so that a starter recipe trains before its user has any."""

import io
import json
import random

from shardtrain.extras import require

_ANIMALS = {"cat": "meow", "cow": "moo", "dog": "woof", "duck": "quack", "owl": "hoot", "sheep": "baa"}
_QUESTIONS = ("What does the {} say?", "Which sound does the {} make?", "How does the {} greet you?")
_OPENINGS = ("", "Hello! ", "Quick question. ", "I forget. ", "Help me out. ", "One more. ")
_VERDICTS = {
    "positive": ("wonderful", "excellent", "a delight", "lovely", "superb", "a real treat"),
    "negative": ("awful", "terrible", "a bore", "dreadful", "poor", "a waste of money"),
}
_REMARKS = {
    "food": ("the soup was cold", "we loved the cake", "breakfast was tasty", "the fish was too salty"),
    "price": ("it cost too much", "the bill was small", "it is good value", "we paid a fortune"),
    "room": ("the bed was soft", "the shower leaked", "our room had a view", "the pillows were hard"),
    "staff": ("the waiter was rude", "everyone was kind", "the porter helped us", "nobody greeted us"),
}
_NAMES = {
    "PER": ("Alice", "Peter Pan", "Sherlock Holmes", "Jane Eyre", "Hamlet", "Oliver Twist", "Heidi"),
    "LOC": ("Paris", "New York", "Nairobi", "Buenos Aires", "Oslo", "Hong Kong", "Peru"),
}
_SENTENCES = ("PER flew to LOC .", "In LOC it rained , said PER .", "PER met PER .", "We left LOC for LOC .")
_SIDE = 32
_IMAGES_IN_A_CLASS = 60


def sample_chats() -> bytes:
    chats = [
        [
            {"role": "user", "content": opening + question.format(animal)},
            {"role": "assistant", "content": f"The {animal} says {sound}."},
        ]
        for animal, sound in _ANIMALS.items()
        for question in _QUESTIONS
        for opening in _OPENINGS
    ]
    random.Random(0).shuffle(chats)
    return "".join(json.dumps({"messages": chat}) + "\n" for chat in chats).encode()


def sample_retrieval() -> bytes:
    """Each question has its answer and, as a hard negative, that for the same animal in another colour."""
    chance, colours = random.Random(0), ["black", "brown", "green", "grey", "pink", "red", "white", "yellow"]
    pairs = [
        {
            "anchor": chance.choice(_QUESTIONS).format(f"{size} {colour} {animal}"),
            "positive": f"A {size} {colour} one goes {sound}.",
            "negatives": [f"A {size} {colours[index - 1]} one goes {sound}."],
        }
        for animal, sound in _ANIMALS.items()
        for size in ("big", "small", "tiny", "young")
        for index, colour in enumerate(colours)
    ]
    chance.shuffle(pairs)
    return "".join(json.dumps(pair) + "\n" for pair in pairs).encode()


def sample_preferences() -> bytes:
    rows = [
        {"prompt": [question], "chosen": [reply], "rejected": [reply | {"content": "I have no idea."}]}
        for question, reply in (json.loads(line)["messages"] for line in sample_chats().splitlines())
    ]
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def sample_prompts() -> bytes:
    sounds = {"cow": "moo", "sheep": "baa", "cat": "mew", "dog": "arf", "raven": "caw", "bee": "hum"}
    kinds = ("A", "The", "My", "Our", "Your", "Her", "His", "That", "This", "One")
    rows = [
        {"prompt": f"{kind} {animal}", "answer": sound} for animal, sound in sounds.items() for kind in kinds
    ]
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def sample_pairs() -> bytes:
    chats = (json.loads(line)["messages"] for line in sample_chats().splitlines())
    pairs = ({"source": question["content"], "target": reply["content"]} for question, reply in chats)
    return "".join(json.dumps(pair) + "\n" for pair in pairs).encode()


def sample_reviews() -> bytes:
    rows = [
        f"The {thing} was {word}{ending},{label}\n"
        for label, words in _VERDICTS.items()
        for word in words
        for thing in ("film", "soup", "hotel", "concert", "book")
        for ending in (".", " from start to finish.")
    ]
    random.Random(0).shuffle(rows)
    return "".join(["text,label\n", *rows]).encode()


def sample_topics() -> bytes:
    """Each review touches on one topic, or on two."""
    chance, rows = random.Random(0), []
    for _ in range(200):
        topics = chance.sample(sorted(_REMARKS), chance.randint(1, 2))
        text = " and ".join(chance.choice(_REMARKS[topic]) for topic in topics)
        rows.append({"text": f"{text.capitalize()}.", "label": topics})
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def sample_entities() -> bytes:
    """Sentences about storybook people and real places."""
    chance, rows = random.Random(0), []
    for _ in range(200):
        tokens, tags = [], []
        for word in chance.choice(_SENTENCES).split():
            words = chance.choice(_NAMES.get(word, [word])).split()
            tokens += words
            tags += [f"B-{word}", *[f"I-{word}"] * (len(words) - 1)] if word in _NAMES else ["O"]
        rows.append({"tokens": tokens, "tags": tags})
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def sample_images() -> dict[str, bytes]:
    """PNG files of shapes in random places and colours, as `CLASS/NUMBER.png`."""
    images, drawing = require("PIL.Image", "vision"), require("PIL.ImageDraw", "vision")
    chance = random.Random(0)
    files = {}
    for shape in ("circle", "square", "triangle"):
        for number in range(_IMAGES_IN_A_CLASS):
            image = images.new("RGB", (_SIDE, _SIDE), tuple(chance.choices(range(80), k=3)))
            radius = chance.randint(7, 12)
            x, y = chance.choices(range(radius, _SIDE - radius), k=2)
            sides = {"circle": 32, "square": 4, "triangle": 3}[shape]
            colour = tuple(chance.choices(range(140, 256), k=3))
            drawing.Draw(image).regular_polygon((x, y, radius), sides, fill=colour)
            image.save(png := io.BytesIO(), format="PNG")
            files[f"{shape}/{number:02}.png"] = png.getvalue()
    return files
