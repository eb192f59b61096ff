"""Prompts for training and judging a draft, written by a model for this project.

    python -m benchmarks.serving.draft_prompts > prompts.txt

prints the training prompts: every task with every subject of its kind, but for a few pairs that are held out. `UNSEEN`
shares no task or subject with them.
"""

import random

_SUBJECTS = """
photosynthesis, the French Revolution, black holes, inflation, machine learning, climate change, the Roman Empire, DNA,
vaccines, electric cars, solar power, democracy, the internet, meditation, volcanoes, earthquakes, the water cycle,
evolution, gravity, quantum computing, cryptography, the stock market, remote work, social media, recycling, sleep,
nutrition, exercise, the human brain, the immune system, ancient Egypt, the Renaissance, the Cold War, jazz, classical
music, photography, architecture, chess, football, yoga, gardening, baking bread, coffee, wine, coral reefs,
rainforests, deserts, whales, dinosaurs, insects, birds, the Moon, Mars, space travel, robots, cloud computing,
databases, computer networks, operating systems, open-source software, video games, film making, poetry, philosophy,
ethics, psychology, economics, taxes, banking, marketing, leadership, teamwork, public speaking, time management, online
learning, libraries, journalism, human rights, immigration, urban planning, public transport, farming, fishing, mining,
nuclear energy, wind power, batteries, plastics, chemistry, algebra, geometry, statistics, probability, calculus,
electricity, magnetism, sound waves, light, weather forecasting, antibiotics, diabetes, stress, friendship, parenting,
retirement, travel, camping, painting, theatre, mythology, world religions, languages, the Industrial Revolution, the
printing press, the Silk Road, medieval castles, the Olympic Games, trade, small businesses, customer service, data
privacy, smartphones
"""
_SUBJECT_TASKS = """
Explain {} in simple terms.|What should everyone know about {}?|Write a short essay on {}.|Give me five facts about {}.
What is the history of {}?|Why do people care about {}?|What are the pros and cons of {}?|Teach a child about {}.
Write a blog post introduction about {}.|I have an exam on {} tomorrow. What should I study?|Write a poem about {}.
How might {} change in the future?|What are some common misconceptions about {}?|Write a short story that involves {}.
Can you give me an overview of {}?|I'm new to {}. Where do I start?|Draft an email inviting my team to a talk on {}.
Make a quiz with three questions on {}.|How does {} affect daily life?|Write a dialogue between two friends about {}.
Outline a presentation on {}.|What are the biggest challenges in {}?|Tell me something surprising about {}.
My friend and I disagree about {}. Can you help us understand it better?|Describe {} step by step.
"""
_JOBS = """
reverse a string, sort a list of numbers, find the largest element in a list, check whether a number is prime, compute a
factorial, count the words in a text, read a CSV file, merge two dictionaries, remove duplicates from a list, compute
Fibonacci numbers, do a binary search, parse a date, validate an email address, download a web page, sum the digits of a
number, flatten a nested list, multiply two matrices, implement a stack, implement a queue, traverse a binary tree, find
the average of a list, write JSON to a file, generate a random password, count the vowels in a string, find the greatest
common divisor, filter even numbers, group records by a key, retry a failing call, list the files in a folder
"""
_JOB_TASKS = """
Write a Python function to {}.|How do I {} in JavaScript?|Show me how to {} in Python, and explain the code.
I need to {}. What is the best approach?|Write a Java method to {}.|Write a Python class that can {}, with an example.
Give me a Python script to {}, with comments.|What mistakes do programmers make when they {}?
"""
_GOALS = """
save money, learn a language, get fit, sleep better, find a job, cook pasta, plan a trip to Japan, write a novel, make
friends in a new city, train a puppy, start a business, buy a house, reduce stress, run a marathon, learn the guitar,
stop procrastinating, eat healthily, negotiate a raise, organize my home, grow tomatoes, study for exams, make pancakes,
plan a wedding, build a website, choose a laptop, apologize to a friend, manage a project, pay off debt, paint a room,
read more
"""
_GOAL_TASKS = """
How can I {}?|Give me some tips to {}.|I want to {}, but I have little time. Any advice?
Make a weekly plan to help me {}.
What are the steps to {}?|I tried to {} and failed. What should I do differently?|What do I need in order to {}?
Write a note encouraging someone who wants to {}.
"""

UNSEEN = (
    "What causes the northern lights?",
    "Compare cats and rabbits as pets for a small flat.",
    "Who was Marie Curie, and what did she discover?",
    "Write a cover letter for a junior accountant.",
    "Write a Python function that converts Celsius to Fahrenheit.",
    "Suggest a menu for a vegetarian dinner party.",
    "Why do leaves turn red in autumn?",
    "Summarize the plot of Romeo and Juliet.",
    "What is the difference between a virus and a bacterium?",
    "My bicycle chain keeps slipping. How do I fix it?",
    "Using SQL, get the ten customers who spent the most last year.",
    "Tell a bedtime story in which a fox loses its way.",
    "A train travels 120 km in 1.5 hours. Work out its speed.",
    "Is it better to rent or to own a car?",
    "Compose a product description for a waterproof backpack.",
    "How do aeroplanes stay in the air?",
)


def split_prompts() -> tuple[list[str], list[str]]:
    """Those to train on, and those held out."""
    prompts = []
    for tasks, fillers in ((_SUBJECT_TASKS, _SUBJECTS), (_JOB_TASKS, _JOBS), (_GOAL_TASKS, _GOALS)):
        for task in tasks.strip().replace("\n", "|").split("|"):
            prompts += [task.format(filler) for filler in " ".join(fillers.split()).split(", ")]
    random.Random(0).shuffle(prompts)
    return prompts[: -len(UNSEEN)], prompts[-len(UNSEEN) :]


if __name__ == "__main__":
    print(*split_prompts()[0], sep="\n")
