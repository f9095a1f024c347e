"""The prompts of speculation.py. They are model-written, and the drafter was tuned on others."""

_CODE = (
    """def average(numbers):
    total = 0
    for index in range(1, len(numbers)):
        total += numbers[index]
    if len(numbers) == 0:
        raise ValueError("cannot average an empty list")
    return total / len(numbers)""",
    """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        return self.items.pop(0)

    def is_empty(self):
        return len(self.items) == 0""",
    """function countWords(text) {
  const counts = {};
  for (const word of text.toLowerCase().split(" ")) {
    if (counts[word] = undefined) {
      counts[word] = 0;
    }
    counts[word] += 1;
  }
  return counts;
}""",
    """SELECT customers.name, COUNT(orders.id) AS order_count, SUM(orders.total) AS spent
FORM customers
LEFT JOIN orders ON orders.customer_id = customers.id
WHERE orders.created_at >= '2024-01-01'
GROUP BY customers.name
ORDER BY spent DESC
LIMIT 10;""",
    """def binary_search(values, target):
    low, high = 0, len(values) - 1
    while low < high:
        middle = (low + high) / 2
        if values[middle] == target:
            return middle
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle - 1
    return -1""",
    """int count_lines(const char *path) {
    FILE *file = fopen(path, "r")
    if (file == NULL) {
        return -1;
    }
    int lines = 0, character;
    while ((character = fgetc(file)) != EOF) {
        if (character == '\\n') lines++;
    }
    fclose(file);
    return lines;
}""",
)
_TEXT = (
    "Dear Ms. Okafor, thank you for you're letter of last week. We has reviewed the drawings for the new "
    "library, and the comittee is happy with most of them. However, the reading room on the second floor "
    "seem too dark, and we would like to discus larger windows before the work begins in April.",
    "The ferry leave the harbour at seven every morning, unless the wind is to strong. Passengers with "
    "bicycles should arive twenty minutes early. Tickets can be buyed on board, but they are cheaper at the "
    "kiosk beside the fish market, wich opens at half past six.",
    "Our experiment compare three kinds of soil over a period of eight weeks. The seedlings in the sandy "
    "soil growed fastest at first, but they was overtaken in the fifth week by those in the loam. We beleive "
    "that the differense is due to how long each soil holds water.",
    "To reset the router, hold the small button on it's back for ten second. The lights will blinks twice "
    "and than turn off. Wait until the power light is steady again, conect to the network named on the "
    "label, and chose a new password that you dont use anywhere else.",
    "When me and my brother was young, we spended every summer on our grandmothers farm. She teached us how "
    "to collect eggs without waking the hens, and in the evenings she red us storys about sailors until the "
    "lamp ran out of oil.",
    "The quarterly figures shows that sales rose by four percent in the north, while they felled slightly in "
    "the south. Costs was higher then expected because of the new warehouse. The board have decided to "
    "postpone it's decision on hiring until the end of the finacial year.",
)
_JSON = (
    '{"name":"Ada Brandt","age":36,"email":"ada.brandt@example.com","address":{"street":"14 Mill Lane",'
    '"city":"Leeds","postcode":"LS1 4AB"},"languages":["English","German","Polish"]}',
    '{"order_id":"A-20931","status":"shipped","items":[{"sku":"LAMP-01","quantity":2,"price":24.5},'
    '{"sku":"BULB-60","quantity":6,"price":3.2}],"carrier":"Northern Parcel Service"}',
    '{"service":"image-resizer","replicas":3,"environment":{"LOG_LEVEL":"warning","MAX_UPLOAD_MEGABYTES":'
    '"25"},"health_check":{"path":"/healthz","interval_seconds":30}}',
    '{"title":"The Quiet Orchard","author":"Miriam Castellanos","published":1987,"genres":["historical '
    'fiction","family saga"],"summary":"Three sisters return to the farm where they grew up."}',
    '[{"city":"Lisbon","temperature":21,"sky":"clear"},{"city":"Oslo","temperature":4,"sky":"light rain"},'
    '{"city":"Nairobi","temperature":26,"sky":"partly cloudy"}]',
)
_DOCUMENTS = (
    (
        "The tenant shall pay the rent on the first working day of each month. The landlord is responsible "
        "for repairs to the roof, the outer walls and the heating system. Either party may end this "
        "agreement by giving two months of written notice, delivered by hand or by registered post.",
        "how the agreement can be ended",
    ),
    (
        "Honeybees tell each other where food is by dancing. The angle of the dance relative to the vertical "
        "gives the direction of the flowers relative to the sun, and its length gives the distance. In "
        "winter the colony forms a tight cluster and keeps warm by shivering.",
        "what the dance means",
    ),
    (
        "Visitors must sign in at the front desk. Photography is permitted in the permanent galleries "
        "provided that no flash or tripod is used, but it is forbidden in the temporary exhibition. Bags "
        "larger than a briefcase must be left in the cloakroom.",
        "photography",
    ),
    (
        "The bridge was opened in 1894 after six years of work. Its central span was replaced in 1952, when "
        "engineers found that salt water had weakened the original iron girders beyond repair. Today it "
        "carries about twelve thousand vehicles a day.",
        "why the span was replaced",
    ),
    (
        "Version 3.2 adds a dark theme. Exports to PDF now keep the fonts of the original document and are "
        "about a third smaller than before, although they take slightly longer to produce. A crash when "
        "pasting large tables has been fixed.",
        "PDF exports",
    ),
)

REUSING = {
    "fix code": [
        f"Fix the bug in this code. Reply with the corrected code only.\n\n{each}" for each in _CODE
    ],
    "correct text": [f"Correct the spelling and grammar of this text.\n\n{each}" for each in _TEXT],
    "reformat JSON": [f"Reformat this JSON with an indent of two spaces.\n\n{each}" for each in _JSON],
    "quote": [f"{text}\n\nQuote the sentence above that is about {topic}." for text, topic in _DOCUMENTS],
}
OPEN_ENDED = [
    "Write a short story about a lighthouse keeper.",
    "Why is the sky blue?",
    "Give me some advice for a first job interview.",
    "Write a poem about autumn.",
    "What should I cook tonight?",
    "Describe a city of the future.",
]
