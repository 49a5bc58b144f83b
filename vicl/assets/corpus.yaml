# The patterns and words of LatentLens's default corpus. <kind> in a pattern stands for a word of that kind.
patterns:
  - There is a <colour> <animal> <doing> in the <place>.
  - We see a <look> <animal> <where> a <thing>.
  - Here is a <animal> with a <look> <part>.
  - A photo of a <animal> <doing> near the <scenery>.
  - A drawing of a <colour> <animal> and a <animal>.
  - A view of the <part> and <part> of a <animal>.
  - It shows a <look> <animal> with <colour> <parts>.
  - There is a <look> <thing> <where> the <thing>.
  - We see a <colour> <thing> in the <place>.
  - Here is a <thing> made of <material>.
  - A photo of a <look> <thing> and a <thing>.
  - A drawing of a <thing> with a <colour> <detail>.
  - It shows a <thing> at the <side>, <where> a <thing>.
  - There is a <thing> in the shape of a <shape>.
  - We see a <colour> <shape> on a <look> <thing>.
  - Here is a <person> <doing> <where> a <thing>.
  - A photo of a <person> holding a <thing>.
  - There is a <notice> sign by the <scenery>.
  - A view of the <scenery> on a <weather> day.
  - It shows a <look> <place> with <colour> <scenery>.
  - We see the <detail> on the <side> of a <thing>.
animal: >
  alligator alpaca ant antelope ape armadillo badger bat bear beaver bee beetle bird bison boar buffalo bull butterfly calf camel
  canary capybara cat caterpillar cheetah chick chicken chimpanzee chipmunk cobra cow coyote crab crane cricket crocodile crow deer
  dinosaur dog dolphin donkey dove dragonfly duck eagle eel elephant elk emu falcon ferret finch fish flamingo fly fox frog gazelle
  gecko giraffe goat goldfish goose gorilla grasshopper gull hamster hare hawk hedgehog hen heron hippo horse hummingbird hyena ibis
  iguana insect jaguar jellyfish kangaroo kingfisher kitten koala ladybug lamb lemur leopard lion lizard llama lobster lynx magpie
  mole monkey moose mosquito moth mouse mule octopus ostrich otter owl ox oyster panda panther parrot peacock pelican penguin pheasant
  pig pigeon pony poodle porcupine puffin puppy quail rabbit raccoon rat raven reindeer rhino robin rooster salmon scorpion seal shark
  sheep shrimp skunk sloth snail snake sparrow spider squid squirrel starfish stork swallow swan tiger toad tortoise toucan trout
  turkey turtle vulture walrus wasp weasel whale wolf woodpecker worm yak zebra
thing: >
  airplane ambulance anchor apple apron armchair arrow axe backpack bag bagel ball balloon banana banner barrel basket bathtub battery
  bed bell belt bench berry bicycle bin biscuit blanket blender board boat bolt book bookshelf boot bottle bowl box bracelet bread
  brick broccoli broom brush bucket burger bus cabbage cabinet cable cake calculator calendar camera can candle candy cannon canoe cap
  car card carpet carrot cart chain chair cheese cherry chest chocolate clock closet coat coconut coffee coin comb compass computer
  cookie corn couch crate crayon crown cucumber cup cupboard curtain cushion desk dice dish doll donut drawer dress dresser drill drum
  egg envelope fan faucet ferry flag flashlight flute football fork fountain frame fridge frisbee glass globe glove grape guitar hammer
  hammock hat helicopter helmet hook hose house hydrant jacket jar jeep jug kettle key keyboard kite knife ladder lamp lantern laptop
  lemon letter lettuce lock magazine magnet mailbox mango map mask mat mattress medal melon microphone microwave mirror monitor mop
  motorcycle mug mushroom nail napkin necklace needle net newspaper notebook oar onion orange oven paddle painting pan pancake parachute
  parcel peach pear pen pencil pepper phone piano pie pillow pineapple pipe pizza plate plum poster pot potato printer pumpkin purse
  puzzle quilt racket radio raft rake ribbon rice ring robot rocket rope rug ruler saddle sailboat salad sandal sandwich saucer sausage
  saw scarf scissors scooter screen screwdriver shelf shield ship shirt shoe shovel sink skateboard ski skirt sled soap sock sofa soup
  spade speaker sponge spoon statue stool stove strawberry stroller submarine suitcase surfboard sweater swing sword table tablet tank
  taxi teapot telescope television tent ticket tie toaster toilet tomato toothbrush torch towel toy tractor trailer train tram tray
  trophy truck trumpet tube umbrella van vase violin wagon wallet wardrobe watch watermelon wheelbarrow whistle wrench yacht
person: >
  artist astronaut athlete baby baker boy chef child clown cowboy cyclist dancer doctor driver farmer firefighter fisherman girl guard
  hiker king man musician nurse officer painter passenger pedestrian person pilot player queen rider runner sailor singer skier
  soldier student surfer teacher tourist waiter woman worker
part: >
  ankle antler arm back beak belly bill body cheek chest chin claw comb crest ear elbow eye face fang feather fin finger foot forehead
  fur hair hand head hip hoof horn jaw knee leg lip mane mouth muzzle neck nose paw shell shoulder skin snout spine tail thigh throat
  toe tongue tooth trunk tusk wing
parts: ears eyes feathers feet fins hooves horns legs markings patches paws scales spots stripes teeth whiskers wings
detail: >
  axle badge base blade border bumper button chimney cord corner cover dial door edge engine grille handle headlight hinge hole hood
  knob label lens lid line logo mast number pattern pedal pocket pole post propeller rim roof screw seat shadow spout stem strap string
  stripe switch symbol taillight text tip tire wheel window windshield wire zipper
place: >
  airport alley aquarium attic bakery barn basement bathroom bedroom cafe canyon castle cave cellar church city classroom countryside
  courtyard desert factory farm field forest garage garden gym hall harbor hospital hotel jungle kitchen laboratory library market marsh
  meadow museum office orchard park pasture playground prairie restaurant room savanna shop stable stadium station studio swamp theater
  town tundra valley village vineyard warehouse wetland workshop yard zoo
scenery: >
  bamboo bank beach boulder branch bridge building bush cactus canal ceiling cliff cloud coast creek dam dirt ditch dock dune fence fern
  fire floor flower fog gate glacier grass gravel ground hay hedge highway hill horizon ice island lake lawn leaf lighthouse log moon
  moss mountain mud oak ocean palm path pavement pebble pier pine plant pond pool puddle rainbow reed reef river road rock rose sand
  sea shore sidewalk sky slope smoke snow soil stairs stone stream street stump sun sunset tower track trail tree tulip tunnel volcano
  wall water waterfall wave wheat windmill
colour: beige black blue bronze brown cream crimson golden gray green ivory maroon navy olive orange pink purple red silver tan teal turquoise violet white yellow
look: >
  ancient bare bent big blurry bright broad broken bumpy busy calm checkered clean closed cracked crooked curly curved damp dark deep
  dirty distant dotted dry dull dusty empty faded fat flat fluffy fresh frozen full furry fuzzy giant glossy hairy heavy hollow huge
  large light little lonely long loose low messy modern muddy narrow neat new old open pale plain pointed polished quiet rough round
  rusty shaggy shallow sharp shiny short sleek slender small smooth soft speckled spotted steep straight striped sturdy tall thick thin
  tidy tilted tiny twisted upright wet wide wild worn wrinkled young
doing: >
  balancing bathing bending chasing climbing crawling crouching dancing digging diving drinking eating falling feeding floating flying
  grazing hanging hiding hopping hunting jumping kneeling landing leaning leaping looking lying perching playing posing resting
  rolling running sitting sleeping sliding staring standing stretching swimming turning wading waiting walking watching
material: aluminum bamboo brass cardboard ceramic clay cloth concrete copper cotton denim foam gold granite iron leather marble metal paper plastic porcelain rubber silk steel straw velvet wax wicker wood wool
shape: arch circle cone crescent cross cube cylinder diamond disc dome heart hexagon octagon oval pentagon pyramid rectangle sphere spiral square star triangle wedge zigzag
where: above against along around behind below beneath beside beyond inside near opposite outside over past under
side: bottom center end front left middle rear right side top
notice: bus caution construction crossing danger detour entry exit hazard limit neon parking railroad road school shop slow speed stop store street traffic warning welcome yield
weather: autumn breezy chilly clear cloudy cold foggy frosty hazy hot humid misty rainy snowy spring stormy summer sunny warm windy winter
