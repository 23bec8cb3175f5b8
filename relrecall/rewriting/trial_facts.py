"""The facts on which `rewrite` tries layers. They are model-written, and never reported as a user's scores."""

from relrecall.datasets.facts import Fact

# A prompt and its paraphrases; then the subject, its object, the new one, and other subjects with that object.
_LOCATED = ("{} is located in the city of", "To visit {}, tourists travel to", "{} is a landmark of")
_COUNTRY = ("{} is a city in the country of", "People who live in {} are citizens of", "{} lies in")
_LANGUAGE = ("The native language of {} is", "At home, {} spoke", "{} wrote letters in")
_MAKER = ("{} is developed by", "The company behind {} is", "{} is a product of")
_SPORT = ("{} plays the sport of", "The game at which {} excels is", "{} is a star of professional")
_ROWS = (
    (_LOCATED, "Buckingham Palace", "London", "Rome", ("Big Ben", "Westminster Abbey", "Hyde Park")),
    (_COUNTRY, "Osaka", "Japan", "Spain", ("Kyoto", "Nagoya", "Hiroshima")),
    (_LANGUAGE, "Victor Hugo", "French", "Russian", ("Voltaire", "Claude Monet", "Jules Verne")),
    (_MAKER, "Gmail", "Google", "Nintendo", ("Android", "Chrome", "YouTube")),
    (_SPORT, "Roger Federer", "tennis", "hockey", ("Rafael Nadal", "Serena Williams", "Andy Murray")),
    (_LOCATED, "The Kremlin", "Moscow", "Boston", ("Red Square", "Gorky Park", "The Bolshoi Theatre")),
    (_COUNTRY, "Hamburg", "Germany", "Brazil", ("Munich", "Cologne", "Stuttgart")),
    (_MAKER, "Excel", "Microsoft", "Apple", ("Windows", "Outlook", "Visual Studio")),
    (_LANGUAGE, "Dante Alighieri", "Italian", "Dutch", ("Galileo", "Giuseppe Verdi", "Michelangelo")),
    (_SPORT, "Babe Ruth", "baseball", "golf", ("Derek Jeter", "Lou Gehrig", "Hank Aaron")),
    (_COUNTRY, "Mumbai", "India", "Norway", ("Chennai", "Kolkata", "Bangalore")),
    (_LOCATED, "The Louvre", "Paris", "Chicago", ("Notre Dame", "The Sorbonne", "Montmartre")),
)
TRIAL_FACTS = tuple(
    Fact(
        subject,
        true,
        "",
        prompt.format(subject),
        rival=new,
        paraphrases=tuple(each.format(subject) for each in paraphrases),
        neighbours=tuple(prompt.format(other) for other in others),
    )
    for (prompt, *paraphrases), subject, true, new, others in _ROWS
)
